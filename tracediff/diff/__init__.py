"""From two traces to a Report. Nothing here knows a vendor."""
