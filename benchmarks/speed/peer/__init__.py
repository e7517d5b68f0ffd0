"""Everything that imports JAX or NumPyro. The other modules import it only when they need it."""

import jax

jax.config.update("jax_enable_x64", True)
# By default only slow compilations are cached, which would leave a warm run partly cold.
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
