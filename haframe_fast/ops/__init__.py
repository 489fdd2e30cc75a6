"""The loss, the loss with a Linear, and the tree frame's product: between checked arguments and a back end.

All are built alike. An eager call goes through an autograd Function to the launch of a kernel. Where
tensors are traced or have no memory of their own, a torch operator takes the Function's place.
"""
