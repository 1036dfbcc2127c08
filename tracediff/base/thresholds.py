"""The numbers that change a rank, a cause or a verdict, each with its reason.

Shares run from 0 to 1. Healthy int8 layers have an own SNR of 30 to 40 dB, and healthy int8 outputs 20 to 35 dB.
"""

# Agreement
LEAST_AGREEMENT = 0.9  # healthy int8 models change up to a tenth of their close calls
LEAST_IOU = 0.85  # an edge that moves by a pixel costs a small region this much
STRAY_CLASS = 0.002  # of the pixels; the IoU of so small a class is chance
NEAR_TIE = 0.1  # between two logits: the probabilities are within a tenth of each other
FIRM_MARGIN = 2.0  # between two logits: one class is seven times as likely as the other
SURE_AGREEMENT = 0.94  # to be shown, at the low end of its range, before a proven fault may be harmless
SAME_BOX_IOU = 0.5  # as in PASCAL VOC
FLIPS_PER_ERROR = 10.0  # an error of 1% carries up to a tenth of all detections over a threshold
LEAST_SCORE = 0.25  # of a detection in a raw head; Ultralytics' default

# The verdict
SURELY_OK_DB = 30.0  # 3% of error, which no user of the models tried could see
OK_DB = 25.0  # enough if no one fault causes most of the error
FEW_SAMPLES = 16  # with fewer, a loss on a sixth of all inputs can go unseen
LEAST_ACCURACY = 0.2  # of a reference; below it, the labels or the preprocessing are wrong
# Allowances: how much lower a figure may be than those two ask.
SLIGHT_DB = 5.0  # for what is read directly: 20 dB is an IoU of 0.9, or 10% of a probability
LABELS_DB = 10.0  # for a bare count of labels: 15 dB is 3% changed
SCORES_DB = 12.0  # for a detector's scores, which sound int8 models leave at 14 to 25 dB
PART_DB = 15.0  # for one sample, column or state: under 10 dB it holds other values, and no noisy copy
WORST_PART_DB = 20.0  # for the worst of many columns or a sample's scores: 6 dB or more in sound int8 models
UNREAD_DB = 20.0  # for the rows in which nothing is detected, which sound int8 models leave at 9 dB or more

POOR_DB = 20.0  # 10% of error: a sample, a layer or a bias this bad is worth naming
NEGLIGIBLE_DB = 60.0  # float16's own precision, far below any quantizer's error
CULPRITS_SHARE = 0.5  # culprits must cause most of the outputs' error
SENSITIVE_SHARE = 2 / 3  # layers that only round must cause that much
CONCENTRATION = 6.0  # where settings are to blame, each culprit costs this many of the other layers
LEAST_JUDGED_VALUES = 8  # over all samples; in fewer, whose rounding leads is chance
DOMINANT_SHARE = 0.35  # a healthy layer with this much is worth a trial as a culprit
LEADING_SHARE = 0.6  # of all measured blame: one layer outweighs the rest together, with a margin
NOTABLE_SHARE = 0.15  # mending less than this gains under 1 dB
MOST_CULPRITS = 3  # findings; more is loss that is spread out
PLOTTED_CULPRITS = 48  # one in each block of a large transformer
MOST_CULPRIT_LAYERS = 0.3  # of the quantized layers, for suspects that do not stand out
LONGEST_LAYER = 4  # nodes with weights; no runtime fuses more, so a longer one is a span of the model
CLEAR_DROP_DB = 15.0  # with no replay; healthy layers lose up to 10 dB where small values meet
CLEAR_DB = 6.0  # one bit: the least difference that rounding alone does not make

# Large sets of samples
TRACED_STEPS = 48  # of a stream
MOST_TRACED_SAMPLES = 64  # by default; more hardly move a layer's figures
FAILING_SAMPLE_DB = 12.0  # under the median; a healthy model's samples lie within half of that
LISTED_SAMPLES = 10

# Ranking
LEADING_LAYERS = 8  # injected alone whatever their span does, and given a cause
EXAMINED_SAMPLES = 4  # for a cause; enough to fit a number per channel
NEGLIGIBLE_SHARE = 0.01  # a span of layers with less is not split
SECOND_FAULT_SHARE = 0.08  # the same, once only a second fault is sought
WILD_INPUT_DB = 6.0  # a layer was never calibrated for inputs this wrong
WRECKING_IMPACT_DB = 15.0  # a layer that alone leaves the outputs below this is faulty, whatever its peers do
BROKEN_LAYER_DB = 12.0  # two bits of signal, which no healthy quantizer leaves
LEAST_PEERS = 3  # layers of one operator, for their median to say what is usual
DROP_CEILING_DB = 40.0, 100.0  # with no replay, drops count from between int8's precision and float32's
FLOAT_NOISE_DB = 80.0  # float32 sums in another order differ by 100 to 130 dB
STILL_MASKED = -20.0  # a Softmax gives such a score 2e-9, as good as a mask's zero
SMALL_SLICE = 0.05  # of the largest slice's RMS: one 8-bit scale leaves such a slice a dozen levels
SIGMOID_FLAT = 4.0  # beyond this, an error in a Sigmoid's input barely reaches its result
NOTABLE_LOSS_DB, SURE_LOSS_DB = 3.0, 10.0  # against a baseline: twice the error, and more than a victim feels

# Experiments. Work is counted in values, of which a run of ResNet-50 has 20 million.
# For one injection; with few outputs, one sample is chance.
INJECTED_WORK = 50_000_000
MOST_INJECTED_SAMPLES = 8
PLENTY_OF_VALUES = 4096  # in one sample's outputs; half as many samples then do
# For all injections, and their least and most number.
SPLITTING_WORK = 1_000_000_000
SPLITTING_RUNS = (6, 160)
TRIED_WORK, MOST_TRIED_SAMPLES = 250_000_000, 32  # for one run of a changed candidate
LEAST_TRIED_VALUES = 128  # judged in a trial, whatever the work; on fewer, luck moves the SNR by over 2 dB
SECOND_LOOK_WORK = 35_000_000  # of one sample; beyond it, the first look's errors will do if they suffice
MOST_SEEDS, MOST_GROUPED_LAYERS = 24, 64  # layers that may start a group, and that are examined as members
ALIKE_DB = 10.0  # one fault leaves its layers' own SNRs within this of each other
LEAST_GAIN_DB = 1.0  # less is not worth a user's time
LISTED_LAYERS = 0.1  # the share to try in float, where the loss is spread out

# Exports
HALF_PRECISION_DB = 40.0  # layers read 45 to 55 dB against bfloat16, and 60 to 70 against float16 or TF32
WRONG_LAYER_DB = 20.0  # below what the model's layers usually read
CLOSE_CALLS = 0.001  # of a step's results; float32's rounding turns far fewer

# Loops
MOST_ITERATIONS = 512  # that are traced, of one sample; and that are compared, of all samples

# Causes
MOST = 0.7  # of a layer's error, for a cause that is seen directly
NEARLY_ALL = 0.9  # for a cause that is fitted, since a fit explains some error by chance
ALL_BUT_NOISE = 0.97  # the same where nothing is rounded, so that a near miss leaves more
CLEAR_RATIO = 4.0  # of two errors' energies: one bit
CONFIRMED_SHARE = 0.5  # for a cause that a run of the changed layer confirms
PARTLY = 1 / 3  # if the weights explain this much, a fused or replaced operator is not blamed
HEALTHY_STEPS = 0.7  # RMS error; rounding gives 0.29 steps, and the rounding of weights about as much again
FEW_LEVELS = 40  # of 256: such a tensor wastes nearly three bits
SLIVER = 1 / 16  # of the declared levels: four bits are wasted
SLIVER_HARMLESS_DB = 45.0  # as with 16 bits, which have four to spare
LEAST_DYNAMIC_STEPS = 6  # in the RMS of an input that is quantized at run time; fewer leave under 26 dB
KERNEL_GAIN_DB = 3.0  # unfused nodes round differently, but never halve the error
UNRELATED_DB = 10.0  # values that agree less than this are others, not a noisy copy
ROUNDED_WEIGHTS_DB = 45.0  # bfloat16 leaves 55 dB
STRETCH = 3.0  # values this much larger than the rest cost the rest over a bit and a half
LEAST_FITTED_VALUES = 8  # beyond the numbers fitted; fewer agree by chance

# Gains that a later layer undoes
RESCALED_BELOW_DB = 30.0  # a gain of 3% reads 30 dB, and a milder one hides among rounding
LONGEST_RESCALED_CHAIN = 8  # layers; each link costs a replay

# Calibration data that is unlike the inputs
WIDESPREAD_SHARE = 0.4  # of the quantized layers; one fault's victims are fewer
LEAST_MISCALIBRATED_LAYERS = 4  # fewer are faults of their own
UNUSED_RANGE = 1 / 6  # of the levels; a well-calibrated sample uses a third or more
CLIPPED_ENERGY = 0.02  # beyond a declared range; percentile calibration clips less
CLIPPED_REPLAY_ENERGY = 0.002  # the same for replayed values, which hold only one layer's excess

# Inputs
SAME_INPUT_DB = 35.0  # what 8 bits leave of a normalised picture, with a margin
SAME_DUMPED_INPUT_DB = 45.0  # stricter, since it only warns, and allows for clipping and rounding first
SAME_SCENE = 0.85  # correlation of thumbnails; other photographs stay below it
SAME_STATISTICS = 0.02  # of the range: published means and stds are rounded by less
# Of a first layer; a known mistake needs less proof than a free one.
NAMED_FIT_DB = 12.0
UNNAMED_FIT_DB = 25.0

# Pairing
LEAST_PAIRED = 0.5  # of the layers with weights; with fewer, a fault is more likely hidden than seen
BELIED_NAMES = 0.2  # of the names that are only numbered; with more, the numbers are another tool's own
SURE_PAIR_DB = 30.0  # needs no second look
GOOD_PAIR_DB = 12.0  # a correlation of 0.97, which neighbouring layers rarely reach
HINTED_PAIR_DB = 6.0  # enough with a hint from the name, or for an output
BETTER_PAIR_DB, TIED_PAIR_DB = 3.0, 1.0  # the lead of a clearly better match, and of one as good
