# Two replicas behind nginx, at 127.0.0.1:50051. docs/deploying.md says how to make the files in secrets/.
name: attnpolicy

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-replica: &replica
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  # No TLS here: only the proxy shares this network.
  command: [serve, pong, --listen, "0.0.0.0:50051", --insecure, --token-file, /run/secrets/token]
  networks: [inside]
  secrets: [token]

services:
  replica-1: *replica
  replica-2: *replica
  proxy:
    <<: *confined
    image: nginxinc/nginx-unprivileged:1.28-alpine
    depends_on:  # nginx looks up the replicas' addresses once, at its start
      replica-1: {condition: service_started, restart: true}
      replica-2: {condition: service_started, restart: true}
    ports: ["${ATTNPOLICY_BIND:-127.0.0.1}:50051:50051"]
    networks: [inside, outside]
    secrets: [tls.crt, tls.key]
    tmpfs: [/tmp]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]

networks:
  inside:
    internal: true
  outside: {}

secrets:
  token:
    file: secrets/token
  tls.crt:
    file: secrets/tls.crt
  tls.key:
    file: secrets/tls.key
