"""What lies between a public function and a device: arguments, primitives, their dispatch, and the cache of plans."""
