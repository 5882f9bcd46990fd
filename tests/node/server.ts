// A guarded MCP server on stdio: npx tsx server.ts USER WORKSPACE [GROUP…]
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { CallToolRequestSchema, ListToolsRequestSchema, type Tool } from "@modelcontextprotocol/sdk/types.js";
import { guarded, visible } from "./guard.js";

const [user, workspace, ...groups] = process.argv.slice(2);
const actor = { caller: { user, groups }, workspace };
const tools: Tool[] = [
  { name: "listContacts", inputSchema: { type: "object" } },
  { name: "sendEmail", inputSchema: { type: "object", properties: { from: { type: "string" } } } },
];

const server = new Server({ name: "mail", version: "1" }, { capabilities: { tools: {} } });
server.setRequestHandler(ListToolsRequestSchema, async () => ({ tools: await visible(actor, tools) }));
server.setRequestHandler(CallToolRequestSchema, ({ params }) =>
  guarded(
    actor,
    params.name,
    params.arguments ?? {},
    async () => ({ content: [{ type: "text", text: `${params.name} ran in ${workspace}` }] }),
    async (objects) => {
      if (!server.getClientCapabilities()?.elicitation) return false;
      const lines = objects.map((each) => `\n${each.kind} ${JSON.stringify(each.object)}`);
      const message = `Allow this call of ${params.name}?${lines.join("")}`;
      const answer = await server.elicitInput({ message, requestedSchema: { type: "object", properties: {} } });
      return answer.action === "accept";
    },
  ),
);
await server.connect(new StdioServerTransport());
