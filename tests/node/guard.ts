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
});

export type Actor = { caller: { user: string }; workspace: string };

function ask(method: string, request: object): Promise<any> {
  const metadata = new grpc.Metadata();
  if (ROLEGATE_FRONTEND_TOKEN) metadata.set("authorization", `Bearer ${ROLEGATE_FRONTEND_TOKEN}`);
  return new Promise((resolve, reject) =>
    policy[method](request, metadata, { deadline: Date.now() + 5000 }, (error: Error, answer: any) =>
      error ? reject(error) : resolve(answer),
    ),
  );
}

/** The tools to show. An outage throws, so that it never looks like an empty list. */
export async function visible(actor: Actor, tools: Tool[]): Promise<Tool[]> {
  const listed = await ask("ListAllowedTools", actor);
  return tools.filter((tool) => listed.tools.some((allowed: any) => allowed.name === tool.name));
}

/** Runs the tool only if the service allows it now. */
export async function guarded(
  actor: Actor,
  tool: string,
  args: Record<string, unknown>,
  run: () => Promise<CallToolResult>,
): Promise<CallToolResult> {
  let verdict;
  try {
    // `pruned` keeps an answer that only asks for arguments out of the decision log.
    verdict = await ask("CheckInvoke", { ...actor, tool, pruned: true });
    if (verdict.refusal?.code === "address_required") {
      // The refusal names the arguments that hold addresses. No others leave this process.
      const fields = Object.fromEntries(verdict.refusal.arguments.map((n: string) => [n, value(args[n])]));
      verdict = await ask("CheckInvoke", { ...actor, tool, arguments: { fields } });
    }
  } catch (error) {
    console.error(error);
    return failure("Unavailable: access could not be checked just now. Try again shortly.");
  }
  return verdict.allowed === true ? run() : failure(verdict.refusal.message);
}

/** A google.protobuf.Value. What is not text travels as false, which is refused as no address. */
function value(given: unknown): object {
  if (given == null) return { nullValue: 0 };
  if (Array.isArray(given)) return { listValue: { values: given.map(value) } };
  return typeof given === "string" ? { stringValue: given } : { boolValue: false };
}

const failure = (text: string): CallToolResult => ({ isError: true, content: [{ type: "text", text }] });
