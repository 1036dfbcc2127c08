"""Read a vendor's dump, and give it the reference's names and shapes. Only `readers` knows vendors."""
