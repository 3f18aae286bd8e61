"""Where offloaded bytes are kept: in pinned host memory, or in unnamed files of the offload folder."""
