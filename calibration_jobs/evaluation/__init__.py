"""Judge a bundle on new data: metrics.json, a report, and gates for CI."""
