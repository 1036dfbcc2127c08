"""From any vendor's dump to a Trace with the reference's names and shapes, and real values. It knows no vendor."""
