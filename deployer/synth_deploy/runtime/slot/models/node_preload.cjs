// Node loads this before a task's own code. It sends each POST that may be a model call through `relay.py`,
// which decides whether it is one. Every other request goes its own way.

const { subscribe } = require("node:diagnostics_channel");
const { appendFileSync, constants, readlinkSync } = require("node:fs");
const http = require("node:http");
const https = require("node:https");
const { syncBuiltinESMExports } = require("node:module");
const { urlToHttpOptions } = require("node:url");

const relay = JSON.parse(process.env.SYNTH_DEPLOY_RELAY);
const [routes, hosts] = [relay.routes, relay.hosts].map((pattern) => new RegExp(pattern, "i"));

/** The relay's address for a request, or null if the request is to go directly. */
function relayed(method, address) {
  try {
    const { protocol, host, pathname, search } = new URL(address);
    const mayBeACall = method.toUpperCase() == "POST" && (routes.test(pathname) || hosts.test(host));
    if (!mayBeACall || host == new URL(relay.address).host) return null;
    return `${relay.address}/${protocol.slice(0, -1)}/${host}${pathname}${search}`;
  } catch {
    return null; // Node reports what is wrong with it.
  }
}

const plainFetch = globalThis.fetch;
if (plainFetch) {
  globalThis.fetch = async (input, init) => {
    const address = relayed(init?.method ?? input?.method ?? "GET", input?.url ?? input);
    if (!address) return plainFetch(input, init);
    // A new request has none of the task's own agent, which may lead to a proxy that cannot reach the relay.
    const request = new Request(input, init);
    const { method, headers, signal, redirect } = request;
    return plainFetch(address, { method, headers, signal, redirect, body: await request.arrayBuffer() });
  };
}

const plainRequest = http.request;
for (const [protocol, client] of Object.entries({ http, https })) {
  const direct = client.request;
  client.request = (...given) => {
    const parts = given.map((each) => (typeof each == "string" || each instanceof URL ? urlToHttpOptions(new URL(each)) : each));
    const { method = "GET", hostname, host, port, path, socketPath, headers, auth, signal, timeout } = Object.assign({}, ...parts);
    const address = !socketPath && relayed(method, `${protocol}://${hostname ?? host ?? "localhost"}:${port ?? ""}${path ?? "/"}`);
    if (!address) return direct(...given);
    const callback = given.find((each) => typeof each == "function");
    return plainRequest(address, { method, headers, auth, signal, timeout }, callback);
  };
}
syncBuiltinESMExports();

/** During a trial, note a socket whose request only reads, so that it is not taken for an unseen call. */
function noteIfItOnlyReads({ method, upgrade }, socket) {
  if (method == "POST" || upgrade) return;
  try {
    const name = readlinkSync(`/proc/self/fd/${socket._handle.fd}`);
    appendFileSync(relay.trialNote, `${name}\n`, { flag: constants.O_WRONLY | constants.O_APPEND });
  } catch {} // Outside a trial, there is no such file.
}
subscribe?.("undici:client:sendHeaders", ({ request, socket }) => noteIfItOnlyReads(request, socket));
subscribe?.("http.client.response.finish", ({ request }) => noteIfItOnlyReads(request, request.socket));
