"""Wire protocols. Each builds requests, reads replies and asks for readiness, and grpcio carries the bytes."""
