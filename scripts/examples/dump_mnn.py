"""Save each operator's result in model.mnn, for the preprocessed frame.npy, as mnn.npz."""

import MNN
import numpy as np

frame, values = np.load("frame.npy"), {}
interpreter = MNN.Interpreter("model.mnn")
session = interpreter.createSession()
given = MNN.Tensor(frame.shape, MNN.Halide_Type_Float, frame, MNN.Tensor_DimensionType_Caffe)
interpreter.getSessionInput(session).copyFrom(given)


def keep(tensors, operator):
    shape = tensors[0].getShape()
    host = MNN.Tensor(
        shape, MNN.Halide_Type_Float, np.zeros(shape, "float32"), MNN.Tensor_DimensionType_Caffe
    )
    tensors[0].copyToHostTensor(host)
    values[operator.getName()] = np.array(host.getData(), "float32").reshape(shape)
    return True


interpreter.runSessionWithCallBackInfo(session, lambda tensors, operator: True, keep)
np.savez("mnn.npz", **values)
