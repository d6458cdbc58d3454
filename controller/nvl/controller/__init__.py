"""The asyncio shell around the core: gRPC, the store and alert delivery."""
