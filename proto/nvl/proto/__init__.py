"""The gRPC API: .proto files and the code generated from them."""
