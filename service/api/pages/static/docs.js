import { TRIAL, storedKey } from "./api.js";

// The server cannot know under which prefix a proxy serves it, and the browser can.
const servers = [{ url: new URL(".", location).href.slice(0, -1) }];
const description = await (await fetch("openapi.json")).json();

const swagger = SwaggerUIBundle({
  spec: { ...description, servers },
  dom_id: "#docs",
  deepLinking: true,
  validatorUrl: null, // The default sends the description's address to swagger.io.
  // A try is no live traffic. The curl command that is shown, to be copied, lacks the header.
  requestInterceptor: (request) => ({ ...request, headers: { ...request.headers, ...TRIAL } }),
  showMutatedRequest: false,
  onComplete: () => storedKey() && swagger.preauthorizeApiKey("bearer", storedKey()),
});
