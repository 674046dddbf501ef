"""What luxpy needs of JAX itself: traced programs, platforms, and small arrays. It knows no layer. Private."""
