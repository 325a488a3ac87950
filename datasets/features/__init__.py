"""Raw features, history features, histogram queries and the encoding of model inputs."""
