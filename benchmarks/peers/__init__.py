"""The parts of cpu.py, which times trtkit beside other engines."""
