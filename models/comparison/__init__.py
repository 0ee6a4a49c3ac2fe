"""Whether one version is worse than another. `evaluate`, `update` and the server all ask here."""
