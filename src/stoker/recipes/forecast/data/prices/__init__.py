"""From one table, as people download it, to series of prices."""
