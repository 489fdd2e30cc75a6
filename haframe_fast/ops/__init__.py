"""The loss and the tree frame's product, between the checked arguments and a back end.

Both are built alike. An eager call goes through an autograd Function to `run`, which launches a kernel.
Where tensors are traced or have no memory of their own, the launch is wrapped in a torch operator.
"""
