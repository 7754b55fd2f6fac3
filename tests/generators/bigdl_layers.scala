// Models that between them use every BigDL class that nnconvert exports. bigdl_layers.py runs this.
import java.io.{File, FileOutputStream, ObjectOutputStream, PrintWriter}

import com.intel.analytics.bigdl.Module
import com.intel.analytics.bigdl.dllib.nn.{Module => _, _}
import com.intel.analytics.bigdl.dllib.nn.abstractnn.Activity
import com.intel.analytics.bigdl.dllib.nn.abstractnn.DataFormat.NHWC
import com.intel.analytics.bigdl.dllib.tensor.Tensor
import com.intel.analytics.bigdl.dllib.utils.{RandomGenerator, T}
import com.intel.analytics.bigdl.numeric.NumericFloat

object Fixtures {
  type Net = Module[Float]

  def filled(container: DynamicContainer[_, _, Float], layers: Seq[Any]): Net = {
    layers.foreach(layer => container.add(layer.asInstanceOf[Net]))
    container.asInstanceOf[Net]
  }
  def chain(layers: Any*): Net = filled(Sequential(), layers)
  def each(layers: Any*): Net = filled(ConcatTable(), layers)
  def pair(after: Any): Net = chain(each(Tanh(), Exp()), after)
  def three(after: Any): Net = chain(each(Tanh(), Sigmoid(), Negative()), after)

  def activations = each(
    ReLU(), ReLU6(), ELU(0.7), LeakyReLU(0.2), PReLU(), PReLU(4), Threshold(0.3, -2), HardTanh(-0.4, 0.6), Clamp(-1, 2),
    HardSigmoid(), HardShrink(0.4), SoftShrink(0.4), TanhShrink(), SoftPlus(2), SoftSign(), LogSigmoid(), Abs(),
    Square(), Negative(), chain(Exp(), AddConstant(1), Log(), Sqrt()), Power(2, 0.5, 3), MulConstant(1.5), SoftMax(),
    LogSoftMax(), SoftMin(), Dropout(0.3, scale = false), GaussianNoise(1), GaussianDropout(0.5), Contiguous(),
    Normalize(2), Normalize(1), Mul(), Add(4), CMul(Array(4)), CAdd(Array(1, 4)), BatchNormalization(4, 0.1))

  def windows = each(
    SpatialConvolution(4, 2, 2, 3, 2, 2, -1, -1), SpatialConvolution(4, 2, 1, 2, withBias = false),
    SpatialMaxPooling(2, 3, 2, 2, -1, -1), SpatialAveragePooling(2, 3, 2, 2, -1, -1),
    SpatialAveragePooling(2, 3, 2, 2, -1, -1, countIncludePad = false),
    SpatialAveragePooling(3, 3, 2, 2, 1, 1, ceilMode = true),
    SpatialAveragePooling(3, 3, 2, 2, 1, 1, ceilMode = true, countIncludePad = false),
    SpatialAveragePooling(3, 3, 2, 2, 1, 0, ceilMode = true, divide = false),
    SpatialAveragePooling(1, 1, globalPooling = true, divide = false),
    SpatialMaxPooling(2, 2, 3, 3).ceil(), SpatialMaxPooling(2, 2, 3, 3, 1, 0).ceil(),
    SpatialZeroPadding(1, 0, -1, 2), UpSampling2D(Array(2, 1)), SpatialDropout2D(0.2), SoftMax(), PReLU(4), Normalize(2),
    Scale(Array(1, 4, 1, 1)), CMul(Array(4, 1, 1)), chain(Select(1, 2), SpatialConvolution(4, 2, 2, 2), SoftMax()))

  def channelsLast = each(
    SpatialConvolution(4, 3, 2, 3, 2, 2, -1, -1, format = NHWC), SpatialConvolution(4, 3, 1, 1, format = NHWC),
    SpatialMaxPooling(2, 3, 2, 2, -1, -1, NHWC), SpatialMaxPooling(3, 2, 2, 2, 1, 0, NHWC).ceil(),
    SpatialAveragePooling(2, 3, 2, 2, -1, -1, format = NHWC),
    SpatialAveragePooling(3, 3, 2, 2, 1, 1, ceilMode = true, countIncludePad = false, format = NHWC),
    SpatialBatchNormalization(4, dataFormat = NHWC), SpatialCrossMapLRN(3, 0.5, 0.75, 2, NHWC),
    UpSampling2D(Array(2, 1), NHWC))

  def volumes = each(
    VolumetricConvolution(2, 2, 2, 3, 2, 2, 1, 2, -1, -1, -1, withBias = false),
    VolumetricMaxPooling(2, 3, 2, 2, 2, 3, 0, 1, 0), VolumetricAveragePooling(3, 2, 3, 2, 2, 2, 1, 0, 1, false, true),
    VolumetricAveragePooling(3, 2, 3, 2, 2, 2, 1, 1, 1, true, true),
    VolumetricFullConvolution(2, 4, 1, 2, 3, 1, 2, 1, 0, 1, 0, 0, 1, 0, 2))

  def axes = each(
    Reshape(Array(6, 2), Some(true)), Reshape(Array(4, 6), Some(false)), View(12), View(2, 3, 4), View(4),
    InferReshape(Array(0, -1)), InferReshape(Array(-1, 2), true), Transpose(Array((2, 3))), Select(2, -1), Narrow(3, 2, -2),
    Sum(2), Sum(2, 2), Mean(3, squeeze = false), Max(2), Min(-1), chain(Unsqueeze(2), Squeeze(2)), Unsqueeze(1, 2),
    Padding(1, 2, 2, 0.5), Padding(3, -1, 3), TimeDistributed(Linear(4, 2)), TemporalConvolution(4, 2, 2),
    TemporalMaxPooling(2, 1), SplitTable(2), SplitTable(2, 2))

  def tables = each(
    three(CAddTable()), pair(CSubTable()), three(CMulTable()), pair(CDivTable()), three(CMaxTable()), three(CMinTable()),
    three(CAveTable()), three(JoinTable(1, 1)), three(JoinTable(-1, 0)), three(SelectTable(2)),
    three(NarrowTable(2, 2)), pair(filled(ParallelTable(), Seq(Linear(4, 2), Abs()))),
    chain(each(pair(Identity()), Abs()), FlattenTable(), SelectTable(2)))

  def inPlace = chain(
    Linear(4, 4), each(Identity(), chain(ReLU(true), Linear(4, 4))), CAddTable(true),
    each(Tanh(), chain(Dropout(0.5, true), MulConstant(2, true)), Identity()))

  def graph = {
    val (image, extra) = (Input[Float](), Tanh().setName("same").inputs())
    val parts = SplitTable(2).setName("split").inputs(image)
    val joined = JoinTable(2, 0).setName("a.b").inputs(Abs().inputs((parts, 3)), Identity().inputs((parts, 1)))
    val hidden = Linear(8, 4).setName("fc").setScaleW(0.5).inputs(joined)
    val difference = CSubTable().inputs(extra, hidden)
    Graph(Array(image, extra), Array(CAddTable().inputs(difference, difference), hidden))
  }

  def twoItemsOfOneTable = {
    val parts = SplitTable(2).inputs()
    Graph(parts, CSubTable().inputs((parts, 3), (parts, 1)))
  }

  def trained = {
    val branches = filled(Concat(2), Seq(SpatialMaxPooling(3, 3, 1, 1), chain(SpatialConvolution(2, 2, 3, 3), ReLU(true))))
    val model = chain(branches, SpatialBatchNormalization(4), View(16).setNumInputDims(3), Dropout(), Linear(16, 3))
    val batch = uniform(2, 2, 4, 4)
    model.getClass.getMethod("getParameters").invoke(model) // moves all parameters into one storage
    model.backward(batch, model.forward(batch))
    model
  }

  def recurrent = chain(Recurrent().add(LSTM(4, 3)), BiRecurrent().add(RnnCell(3, 2, Tanh())))

  def flat(value: Activity): Seq[Tensor[Float]] =
    if (value.isTensor) Seq(value.toTensor[Float])
    else (1 to value.toTable.length).flatMap(i => flat(value.toTable[Activity](i)))
  def values(tensor: Tensor[Float]) = Tensor[Float]().resizeAs(tensor).copy(tensor).storage.array.take(tensor.nElement)
  def list(items: Seq[Any]) = items.mkString("[", ",", "]")
  def json(tensors: Seq[Tensor[Float]]) = list(tensors.map(t => list(Seq(list(t.size), list(values(t))))))

  def uniform(shape: Int*) = Tensor[Float](shape.toArray).rand(-3, 3)

  def record(folder: File, model: Net, inputs: Tensor[Float]*): Unit = {
    folder.mkdirs()
    val statistics = Option(model.getExtraParameter()).toSeq.flatten
    val parameters = Option(model.parameters()).toSeq.flatMap(_._1)
    parameters.foreach(_.rand(-1, 1))
    statistics.foreach(_.rand(0.5, 2))
    model.evaluate()
    model.saveModule(s"$folder/model.bigdl", null, true)
    val stream = new ObjectOutputStream(new FileOutputStream(s"$folder/model.java"))  // what `save` does
    stream.writeObject(model)
    stream.close()
    val copies = inputs.map(_.clone)
    val outputs = flat(model.forward(if (copies.length == 1) copies.head else T.seq(copies)))
    val file = new PrintWriter(s"$folder/record.json")
    file.write(s"""{"input": ${json(inputs)}, "output": ${json(outputs)}, "weights": ${json(parameters ++ statistics)}}""")
    file.close()
  }

  def main(arguments: Array[String]): Unit = {
    def folder(name: String) = new File(arguments(0), name)
    RandomGenerator.RNG.setSeed(1)
    record(folder("activations"), activations, uniform(3, 4))
    record(folder("windows"), windows, uniform(2, 4, 6, 5))
    record(folder("channels-last"), channelsLast, uniform(2, 6, 5, 4))
    record(folder("volumes"), volumes, uniform(2, 2, 3, 4, 5))
    record(folder("axes"), axes, uniform(2, 3, 4))
    record(folder("tables"), tables, uniform(3, 4))
    record(folder("in-place"), inPlace, uniform(3, 4))
    record(folder("graph"), graph, uniform(2, 3, 4), uniform(2, 4))
    record(folder("recurrent"), recurrent, uniform(2, 3, 4))
    record(folder("lookup"), chain(LookupTable(5, 3)), Tensor[Float](T(T(1f, 5f, 2f), T(3f, 3f, 4f))))
    record(folder("two-items"), twoItemsOfOneTable, uniform(2, 3, 4))
    record(folder("trained"), trained, uniform(2, 2, 4, 4))
    sys.exit(0)
  }
}
