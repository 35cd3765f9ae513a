# TRANSITIONAL: begin
from trtkit.quantize.tuning.search import tune_checkpoint as tune_checkpoint

# TRANSITIONAL: end
