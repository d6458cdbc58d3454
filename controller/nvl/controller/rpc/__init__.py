"""What every gRPC call passes through: authentication, rate limits and the end of a term."""
