"""Raw keys: 64 bits as `uint32[..., 2]`, low word first, so that `jit` cannot cut them."""

from jax_aclnn._keys.encoding import encode
from jax_aclnn._keys.hashing import combine, from_ids, hash

__all__ = ["combine", "encode", "from_ids", "hash"]
