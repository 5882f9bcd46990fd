// Reads a JSON list of texts, and prints how Node.js reads each: `node parse.mjs path|url`.
import { readFileSync } from "node:fs";
import { posix } from "node:path";

const readers = {
  path: (text) => posix.resolve(text),
  url(text) {
    const url = URL.canParse(text) && new URL(text);
    return url ? [url.protocol.slice(0, -1), url.hostname, url.port] : null;
  },
};
const texts = JSON.parse(readFileSync(0, "utf8"));
console.log(JSON.stringify(texts.map(readers[process.argv[2]])));
