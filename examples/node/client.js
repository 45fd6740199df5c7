// Play JPEG or PNG files as one episode, with nothing of attnpolicy but its .proto.
//
//   npm install
//   node client.js 127.0.0.1:50051 frame1.png frame2.png     (start `attnpolicy serve pong` first)

import { readFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { load } from "@grpc/proto-loader";

const [address, ...files] = process.argv.slice(2);
const proto = await load(fileURLToPath(new URL("../../protos/policy.proto", import.meta.url)), { enums: String });
const { PolicyService } = grpc.loadPackageDefinition(proto).attnpolicy.v1;
const client = new PolicyService(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });

try {
  const { actions } = await promisify(client.describe.bind(client))({});
  const stream = client.play();
  const responses = stream[Symbol.asyncIterator]();
  for (const [frameId, file] of files.entries()) {
    const encoding = /\.png$/i.test(file) ? "ENCODING_PNG" : "ENCODING_JPEG";
    stream.write({ steps: [{ frameId, frame: { encoding, data: await readFile(file) }, saliency: "SALIENCY_ATTENTION" }] });
    const [{ action, saliency }] = (await responses.next()).value.decisions;
    const peak = saliency.pixels.reduce((best, weight, at, all) => (weight > all[best] ? at : best), 0);
    console.log(`${file}: ${actions[action]}, looking at x=${peak % saliency.width} y=${Math.floor(peak / saliency.width)}`);
  }
  stream.end();
  await responses.next();
} catch (error) {
  console.error(error.message);
  process.exit(1);
} finally {
  client.close();
}
