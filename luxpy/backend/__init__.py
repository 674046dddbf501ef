"""Private utilities on top of JAX: jaxprs, platforms, random keys and small arrays. Nothing here imports a layer."""
