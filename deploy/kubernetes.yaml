# Two replicas behind a Service, with TLS and a token from the Secret `attnpolicy`. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnpolicy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: attnpolicy
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: server
          image: registry.example/attnpolicy:latest  # where you pushed it
          args:
            - serve
            - pong
            - --listen=0.0.0.0:50051
            - --health=0.0.0.0:50052  # the kubelet's probes come without TLS
            - --tls-cert=/run/secrets/tls.crt
            - --tls-key=/run/secrets/tls.key
            - --token-file=/run/secrets/token
          ports:
            - {name: grpc, containerPort: 50051}
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: attnpolicy, defaultMode: 288}  # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: attnpolicy
spec:
  selector:
    app.kubernetes.io/name: attnpolicy
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: attnpolicy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: attnpolicy
