"""The workloads as other libraries do them. These run in an environment of their own."""
