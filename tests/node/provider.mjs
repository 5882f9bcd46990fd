// A company's OpenID Connect provider, on a free port. It prints its issuer, and ends with its
// standard input. tests/gateway/provider.py controls it through /control/.
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";

import { decodeJwt, decodeProtectedHeader, SignJWT } from "jose";
import Provider from "oidc-provider";

const usual = () => ({
  accounts: {}, // the claims of each `sub`
  down: false,
  refresh_tokens: true,
  claims_in: "userinfo", // or "id_token"
  forged: {}, // claims that replace those of "id_token", "userinfo", "discovery" or "jwks"
  header: {}, // the same for a forged ID token's header, where null removes a member
  refreshes: 0,
});
let state = usual();

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const client = {
  redirect_uris: ["http://127.0.0.1/sign-in/callback"],
  grant_types: ["authorization_code", "refresh_token"],
};
const kinds = ["AccessToken", "Grant", "IdToken", "Interaction", "RefreshToken", "Session"];

const provider = new Provider(issuer, {
  clients: [
    { ...client, client_id: "rolegate", client_secret: "provider-secret-for-tests-only" },
    { ...client, client_id: "public", token_endpoint_auth_method: "none" },
  ],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["for tests only"] },
  ttl: Object.fromEntries(kinds.map((kind) => [kind, 3600])),
  claims: {
    email: ["email", "email_verified", "xms_edov"],
    profile: ["name", "preferred_username"],
    groups: ["groups"],
  },
  conformIdTokenClaims: false,
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  rotateRefreshToken: true, // and a second use of one ends its grant
  issueRefreshToken: (ctx, client, code) => state.refresh_tokens && code.scopes.has("offline_access"),
  findAccount: (ctx, sub) =>
    state.accounts[sub] && {
      accountId: sub,
      claims: (use) => ({ ...(use === state.claims_in && state.accounts[sub]), sub }),
    },
  extraTokenClaims: (ctx, token) => token.resourceServer && state.accounts[token.accountId],
});
// A gateway listens on whichever port is free.
provider.Client.prototype.redirectUriAllowed = (uri) =>
  /^https?:\/\/(127\.0\.0\.1|localhost)(:\d+)?\/sign-in\/callback$/.test(uri);

const controls = {
  reset: () => (state = usual()),
  set: (changes) => Object.assign(state, changes),
  async jwt({ sub, audience, scope }) {
    const format = { audience, scope, accessTokenFormat: "jwt" };
    const resourceServer = new provider.ResourceServer(audience, format);
    const client = await provider.Client.find("public");
    return { jwt: await new provider.AccessToken({ accountId: sub, client, scope, resourceServer }).save() };
  },
};

// It asks for a name and no password, and consents by itself. An empty name cancels.
async function interact(ctx) {
  const { prompt, params, session } = await provider.interactionDetails(ctx.req, ctx.res);
  let result = { error: "access_denied" };
  if (prompt.name === "consent") {
    const grant = new provider.Grant({ accountId: session.accountId, clientId: params.client_id });
    grant.addOIDCScope(params.scope);
    result = { consent: { grantId: await grant.save() } };
  } else if (ctx.method === "GET") {
    ctx.body = `<!doctype html><title>Acme</title><form method="post">
      <label>Name <input name="login"></label> <button>Sign in</button></form>`;
    return;
  } else {
    const accountId = new URLSearchParams(await text(ctx.req)).get("login");
    if (state.accounts[accountId]) result = { login: { accountId } };
  }
  ctx.status = 303;
  ctx.redirect(await provider.interactionResult(ctx.req, ctx.res, result));
}

provider.use(async (ctx, next) => {
  const [, first, second] = ctx.path.split("/");
  if (first === "control") return (ctx.body = await controls[second](await json(ctx.req)));
  if (state.down) return (ctx.status = 503);
  if (first === "interaction") return interact(ctx);
  await next();
  if (ctx.oidc?.params?.grant_type === "refresh_token") state.refreshes += 1;
  const forged = state.forged[ctx.oidc?.route];
  if (forged) ctx.body = { ...ctx.body, ...forged };
  const token = ctx.body?.id_token;
  if (token && state.forged.id_token) {
    const header = Object.entries({ ...decodeProtectedHeader(token), ...state.header });
    ctx.body.id_token = await new SignJWT({ ...decodeJwt(token), ...state.forged.id_token })
      .setProtectedHeader(Object.fromEntries(header.filter(([, value]) => value !== null)))
      .sign(privateKey);
  }
});

server.on("request", provider.callback());
process.stdin.on("end", () => process.exit()).resume();
console.log(issuer);
