import { storedKey } from "./api.js";

const swagger = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  deepLinking: true,
  validatorUrl: null, // The default sends the description's address to swagger.io.
  onComplete: () => storedKey() && swagger.preauthorizeApiKey("bearer", storedKey()),
});
