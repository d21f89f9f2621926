"""The data paths. Each implements `transport.link.Link`."""
