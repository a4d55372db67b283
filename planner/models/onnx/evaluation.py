"""Running ONNX nodes with onnx's reference evaluator, if they only compute tensors from tensors."""

from typing import Any

from cluster_specs.inputs.errors import InputError, quoted
from planner.models.onnx.files import messages_in, onnx, op_name

# The standard's ops on text and images are not here: they reach the process's locale, and decoders in other libraries.
_PURE_OPS = """
Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Bernoulli
BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike CausalConvWithState Ceil Celu
CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos
Cosh CumProd CumSum DFT DeformConv DepthToSpace DequantizeLinear DequantizePacked Det Div Dropout DynamicQuantizeLinear
Einsum Elu Equal Erf Exp Expand Expm1 EyeLike Flatten Floor GRU Gather GatherElements GatherND GeGLU Gelu Gemm
GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupedMatMul
HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM
LayerNormalization LeakyRelu Less LessOrEqual LinearAttention Log Log1p LogCumSumExp LogSoftmax Loop LpNormalization
LpPool MatMul MatMulInteger Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Min Mish Mod
Mul Multinomial Neg NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot Optional OptionalGetElement
OptionalHasElement Or PRelu Pack Pad Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN RandomNormal
RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign
RotaryEmbedding Round STFT Scan Scatter ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty
SequenceErase SequenceInsert SequenceLength SequenceMap Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze Sub Sum SwiGLU Swish Tan Tanh
TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Trilu Unique Unpack Unsqueeze Upsample Where Xor
ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer ai.onnx.ml.Imputer ai.onnx.ml.LinearRegressor
ai.onnx.ml.Normalizer ai.onnx.ml.OneHotEncoder ai.onnx.ml.Scaler
"""
PURE_OPS = frozenset(_PURE_OPS.split())


def evaluator_of(proto: onnx.ModelProto | onnx.GraphProto, opset: int | None = None) -> Any:
    """Make an evaluator, after checking every node at any depth. A graph needs the `opset` of its model."""
    from onnx.reference import ReferenceEvaluator

    defined = {(function.domain, function.name) for function in messages_in(proto, onnx.FunctionProto)}
    for node in messages_in(proto, onnx.NodeProto):
        # The evaluator prefers its own op to a function of the same name.
        is_function = (node.domain, node.op_type) in defined and not onnx.defs.has(node.op_type, node.domain)
        if op_name(node) not in PURE_OPS and not is_function:
            raise InputError(
                f"the op {quoted(op_name(node))} would have to be run, but is not among the pure tensor ops that a "
                "file may call. Export the model without it."
            )
    return ReferenceEvaluator(proto, opsets={"": opset} if opset else None)
