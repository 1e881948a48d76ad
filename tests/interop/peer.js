// A second implementation of part of docs/protocol.md, on js-libp2p. It listens on loopback only.
//
//   node peer.js serve            be a bootstrap, and print its address
//   node peer.js fetch ADDRESS    find the one run, download its base, and print each file's SHA-256
import { createHash, createPublicKey, generateKeyPairSync, sign, verify } from "node:crypto";
import { once } from "node:events";
import https from "node:https";
import { buffer } from "node:stream/consumers";
import { noise } from "@chainsafe/libp2p-noise";
import { yamux } from "@chainsafe/libp2p-yamux";
import { identify } from "@libp2p/identify";
import { kadDHT, passthroughMapper } from "@libp2p/kad-dht";
import { ping } from "@libp2p/ping";
import { tcp } from "@libp2p/tcp";
import { decode, encode } from "@msgpack/msgpack";
import { multiaddr } from "@multiformats/multiaddr";
import { createLibp2p } from "libp2p";
import { CID } from "multiformats/cid";
import { sha256 as multihash } from "multiformats/hashes/sha2";

const sha256 = (data) => createHash("sha256").update(data).digest("hex");
const domain = (kind) => Buffer.from(`intellect-node/${kind}\0`);

function demand(holds, what) {
  if (!holds) throw new Error(`wrong ${what}`);
}

function open(bytes) {
  const raw = Buffer.from(bytes);
  const start = 2 + raw[1];
  const kind = raw.subarray(2, start).toString();
  const signer = raw.subarray(start + 32, start + 64);
  const jwk = { kty: "OKP", crv: "Ed25519", x: signer.toString("base64url") };
  const signed = Buffer.concat([domain(kind), raw.subarray(0, -64)]);
  demand(raw[0] === 1, "version");
  demand(verify(null, signed, createPublicKey({ key: jwk, format: "jwk" }), raw.subarray(-64)), "signature");
  return { kind, signer: signer.toString("hex"), body: decode(raw.subarray(start + 64, -64)) };
}

function passFor(certificate) {
  const { publicKey, privateKey } = generateKeyPairSync("ed25519");
  const signer = Buffer.from(publicKey.export({ format: "jwk" }).x, "base64url");
  const content = Buffer.concat([Buffer.from("\x01\x04pass"), Buffer.alloc(32), signer, encode({ certificate })]);
  const signature = sign(null, Buffer.concat([domain("pass"), content]), privateKey);
  return Buffer.concat([content, signature]).toString("base64");
}

async function ask(node, run, path) {
  const request = https.get({
    host: node.hosts[0],
    port: node.port,
    path: `/v1/runs/${run}/${path}`,
    headers: { Authorization: `Pass ${passFor(node.certificate)}` },
    agent: false,
    rejectUnauthorized: false, // The certificate is pinned below.
  });
  const [response] = await once(request, "response");
  demand(sha256(response.socket.getPeerCertificate().raw) === node.certificate, "certificate");
  demand(response.statusCode === 200, `status ${response.statusCode} for ${path}`);
  return buffer(response);
}

function start(serves) {
  const sequence = (value) => open(value).body.sequence ?? 0;
  return createLibp2p({
    addresses: { listen: serves ? ["/ip4/127.0.0.1/tcp/0"] : [] },
    transports: [tcp()],
    connectionEncrypters: [noise()],
    streamMuxers: [yamux()],
    connectionManager: { inboundConnectionThreshold: 100 },
    services: {
      identify: identify(),
      ping: ping(),
      dht: kadDHT({
        protocol: "/intellect/kad/1.0.0",
        clientMode: !serves,
        peerInfoMapper: passthroughMapper,
        validators: { intellect: async (_, value) => void open(value) },
        selectors: {
          intellect: (_, values) => values.map(sequence).lastIndexOf(Math.max(...values.map(sequence))),
        },
      }),
    },
  });
}

async function fetchBase(bootstrap) {
  const libp2p = await start(false);
  await libp2p.dial(multiaddr(bootstrap));
  const get = (key) => libp2p.contentRouting.get(Buffer.from(`/intellect/${key}`));
  const topic = CID.createV1(0x55, await multihash.digest(Buffer.from("/intellect/runs")));
  const { value: provider } = await libp2p.contentRouting.findProviders(topic).next();
  const node = open(await get(`node/${Buffer.from(provider.id.publicKey.raw).toString("hex")}`)).body;
  const [run] = node.runs;
  const record = await get(`run/${run}`);
  demand(sha256(record) === run, "run");
  const head = open(await ask(node, run, "head"));
  demand(head.signer === open(record).signer, "owner");

  const digest = head.body.base.manifest;
  const manifest = await ask(node, run, `blobs/${digest}`);
  demand(sha256(manifest) === digest, "manifest");
  const { files } = open(manifest).body;
  const pieces = [...new Set(files.flatMap((file) => file.shards.map((shard) => shard.digest)))];
  const hashes = {};
  for (const file of files) {
    const whole = createHash("sha256");
    for (const shard of file.shards) {
      whole.update(await ask(node, run, `checkpoints/${digest}/shards/${pieces.indexOf(shard.digest)}`));
    }
    hashes[file.name] = whole.digest("hex");
  }
  await libp2p.stop();
  return { run, hashes };
}

const [command, address] = process.argv.slice(2);
const result =
  command === "serve" ? { address: String((await start(true)).getMultiaddrs()[0]) } : await fetchBase(address);
console.log(JSON.stringify(result));
