// The two calls to rolegate, from a TypeScript MCP server.
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { CallToolResult, Tool } from "@modelcontextprotocol/sdk/types.js";

const { ROLEGATE_SERVER = "127.0.0.1:50051", ROLEGATE_FRONTEND_TOKEN, PROTO_DIR = "proto" } = process.env;
const api: any = grpc.loadPackageDefinition(
  loadSync("rolegate/v1/policy.proto", { includeDirs: [PROTO_DIR], arrays: true }),
);
// Plaintext is for loopback, and must not go to an http_proxy. Elsewhere use createSsl().
const policy = new api.rolegate.v1.PolicyService(ROLEGATE_SERVER, grpc.credentials.createInsecure(), {
  "grpc.enable_http_proxy": 0,
  // Without pings, calls would keep timing out on a connection that has gone silent.
  "grpc.keepalive_time_ms": 5000,
  "grpc.keepalive_timeout_ms": 5000,
  "grpc.keepalive_permit_without_calls": 1,
});

export type Actor = { caller: { user: string; groups?: string[] }; workspace: string };

function ask(method: string, request: object): Promise<any> {
  const metadata = new grpc.Metadata();
  if (ROLEGATE_FRONTEND_TOKEN) metadata.set("authorization", `Bearer ${ROLEGATE_FRONTEND_TOKEN}`);
  const { path, requestSerialize, responseDeserialize } = api.rolegate.v1.PolicyService.service[method];
  const options = { deadline: Date.now() + 5000 };
  return new Promise((resolve, reject) =>
    // The suffix states the API version, so that an older service refuses the call.
    policy.makeUnaryRequest(`${path}_api1`, requestSerialize, responseDeserialize, request, metadata, options,
      (error: Error, answer: any) => (error ? reject(error) : resolve(answer))),
  );
}

/** The tools to show. An outage throws, so that it never looks like an empty list. */
export async function visible(actor: Actor, tools: Tool[]): Promise<Tool[]> {
  const listed = await ask("ListAllowedTools", actor);
  return tools.filter((tool) => listed.tools.some((allowed: any) => allowed.name === tool.name));
}

/** Runs the tool only if the service allows it now. `confirm` asks the person, and is true for a yes. */
export async function guarded(
  actor: Actor,
  tool: string,
  args: Record<string, unknown>,
  run: () => Promise<CallToolResult>,
  confirm: (objects: { kind: string; object: string }[]) => Promise<boolean> = async () => false,
): Promise<CallToolResult> {
  let verdict;
  try {
    // `pruned` keeps an answer that only asks for arguments out of the decision log.
    let request: object = { ...actor, tool, pruned: true };
    verdict = await ask("CheckInvoke", request);
    if (["address_required", "object_required"].includes(verdict.refusal?.code)) {
      // The refusal names the arguments that hold addresses and objects. No other value is sent,
      // unless an approver may have to see the whole call.
      const { arguments: addresses, selectors, allArguments } = verdict.refusal;
      const paths = [...addresses.map((name: string) => [name]), ...selectors.map(steps)];
      request = allArguments
        ? { ...actor, tool, allArguments, arguments: whole(args).structValue }
        : { ...actor, tool, selectors, exactBooleans: true, arguments: struct(args, paths) };
      verdict = await ask("CheckInvoke", request);
    }
    if (verdict.refusal?.code === "confirmation_required" && (await confirm(verdict.refusal.objects))) {
      verdict = await ask("CheckInvoke", { ...request, confirmed: true });
    }
  } catch (error) {
    console.error(error);
    return failure("Unavailable: access could not be checked just now. Try again shortly.");
  }
  return verdict.allowed === true ? run() : failure(verdict.refusal.message);
}

const steps = (selector: string) => selector.split(".").map((step) => step.replace(/[?[].*/, ""));

/** A google.protobuf.Struct. Every key stays, so that the service can refuse "To" beside "to". */
function struct(given: object, paths: string[][]): object {
  const below = (key: string) => paths.filter((path) => path[0] === key).map((path) => path.slice(1));
  return { fields: Object.fromEntries(Object.entries(given).map(([key, held]) => [key, value(held, below(key))])) };
}

/** A google.protobuf.Value. False stands in where no path ends, and {} for what is misshapen where one does. */
function value(given: unknown, paths: string[][]): object {
  if (given == null) return { nullValue: 0 };
  if (Array.isArray(given) && paths.length) return { listValue: { values: given.map((item) => value(item, paths)) } };
  if (typeof given === "object" && paths.some((path) => path.length)) return { structValue: struct(given, paths) };
  if (paths.every((path) => path.length)) return { boolValue: false };
  return whole(typeof given === "object" ? {} : given);
}

/** A google.protobuf.Value with nothing left out. */
function whole(given: unknown): { structValue?: object; [kind: string]: unknown } {
  if (given == null) return { nullValue: 0 };
  if (Array.isArray(given)) return { listValue: { values: given.map(whole) } };
  if (typeof given === "string") return { stringValue: given };
  if (typeof given === "number") return { numberValue: given };
  if (typeof given === "boolean") return { boolValue: given };
  return { structValue: { fields: Object.fromEntries(Object.entries(given).map(([key, held]) => [key, whole(held)])) } };
}

const failure = (text: string): CallToolResult => ({ isError: true, content: [{ type: "text", text }] });
