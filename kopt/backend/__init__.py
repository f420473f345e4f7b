"""kopt as a torch.compile backend: Dynamo's graphs become tasks, and saved kernels take their place."""
