// Lists tools and makes one call with the TypeScript SDK's client: URL TOKEN TOOL ARGUMENTS
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, token, name, args] = process.argv.slice(2);
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
await client.listTools();
console.log(JSON.stringify(await client.callTool({ name, arguments: JSON.parse(args) })));
await client.close();
