// The official TypeScript SDK on node:http, with JSON replies. A legacy client gets a session,
// which spares the SDK from building a server for each of its requests.
import { randomUUID } from 'node:crypto';
import { createServer } from 'node:http';
import { NodeStreamableHTTPServerTransport, toNodeHandler } from '@modelcontextprotocol/node';
import { McpServer, createMcpHandler } from '@modelcontextprotocol/server';
import { z } from 'zod';

const tool = {
  description: 'Add two integers.',
  inputSchema: z.object({ a: z.number().int(), b: z.number().int() }),
  outputSchema: z.object({ result: z.number().int() }),
};

function build() {
  const server = new McpServer({ name: 'bench', version: '0' });
  server.registerTool('add', tool, async ({ a, b }) => ({
    content: [{ type: 'text', text: String(a + b) }],
    structuredContent: { result: a + b },
  }));
  return server;
}

const modern = toNodeHandler(createMcpHandler(build, { responseMode: 'json' }));
const legacy = new NodeStreamableHTTPServerTransport({
  sessionIdGenerator: randomUUID,
  enableJsonResponse: true,
});
await build().connect(legacy);

createServer((request, response) =>
  request.headers['mcp-method'] ? modern(request, response) : legacy.handleRequest(request, response),
).listen(Number(process.argv[2]), '127.0.0.1');
