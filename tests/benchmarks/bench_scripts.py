"""The benchmark's inputs and peers. Each runs in a process of its own, so that its imports and memory count."""

MAKE_INPUTS = """
import peft, torch, torchvision, transformers
from torch import nn
torch.manual_seed(0)
weights = {f"blocks.{i}.weight": torch.randn(1024, 1024) / 32 for i in range(256)}
torch.save(weights, "big.pth")
torch.save({name: w + 1e-4 for name, w in weights.items()}, "tuned.pth")
for count, name in ((20_000, "many"), (10_000, "10000-tensors"), (100_000, "100000-tensors")):
    torch.save({f"blocks.{i}.weight": torch.randn(4, 4) for i in range(count)}, f"{name}.pth")
for count in (300, 3000):
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(count // 3)]
    torch.save(nn.Sequential(*(layer for block in blocks for layer in block)), f"{count}-layers.pth")
for size in (512, 5120):
    torch.save({"table": torch.ones(size, 1 << 18), "after": torch.ones(4)}, f"{size}-mib.pth")
torch.save(torchvision.models.resnet18().state_dict(), "resnet18.pth")
vgg = torchvision.models.vgg16_bn()
torch.save(nn.Sequential(*vgg.features, nn.Flatten(), *vgg.classifier).eval(), "vgg16.pth")
sizes = dict(hidden_size=1536, intermediate_size=4096, num_hidden_layers=16, num_attention_heads=12)
llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
llama.save_pretrained("base")
lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(llama, lora).save_pretrained("adapter")
"""
EMPTY_TYPER = "import typer\ntyper.run(lambda: None)"
LIST = """
import torch
for name, tensor in torch.load('{}', mmap=True).items(): print(name, tensor.dtype, tensor.shape)
"""
SHAPES = "import torch\nprint(torch.nn.Conv2d(1, 1, 3, 2)(torch.empty(1, 224, 224)).shape)"
CONVERT = """
import torch, safetensors.torch
state = torch.load('big.pth', mmap=True)
safetensors.torch.save_file({{name: tensor{} for name, tensor in state.items()}}, 'out/m')
"""
EXPORT = """
import torch
model = torch.load('vgg16.pth', weights_only=False)
torch.onnx.export(model, (torch.randn(1, 3, 224, 224),), 'out/m.onnx', dynamo={})
"""
STATISTICS = """
import torch
for name, t in torch.load('big.pth', mmap=True).items():
    print(name, t.mean(), t.std(), t.abs().max(), t.isfinite().all())
"""
DIFF = """
import torch
a, b = (torch.load(path, mmap=True) for path in ('big.pth', 'tuned.pth'))
for name in a:
    change = b[name] - a[name]
    print(name, change.norm() / a[name].norm(), change.abs().max())
"""
MERGE = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained('base')
peft.PeftModel.from_pretrained(base, 'adapter').merge_and_unload().save_pretrained('out')
"""
AVERAGE = """
import torch
a, b = (torch.load(path, mmap=True) for path in ('big.pth', 'tuned.pth'))
torch.save({name: (a[name] + b[name]) / 2 for name in a}, 'out/m.pth')
"""
INFERENCE = """
import statistics, timeit, numpy
from nnconvert._runtime.session import Session
sessions = [Session(path) for path in ('out/m.onnx', 'out/theirs.onnx')]
x = numpy.random.default_rng(0).standard_normal({shape}, 'float32')
turns = [[timeit.timeit(lambda: session.run([x]), number=1) for session in sessions] for _ in range({runs})]
print([statistics.median(times) for times in zip(*turns)])
"""
KERAS = "import os\nos.environ['KERAS_BACKEND'] = '{}'\nimport keras, numpy\n"
MAKE_KERAS_INPUT = KERAS.format("torch") + "keras.applications.ResNet50(weights=None).save('resnet50.keras')"
KERAS_EXPORT = f"""{KERAS}
model = keras.saving.load_model('resnet50.keras')
model(numpy.zeros((1, 224, 224, 3), 'float32'))  # it exports only a model that has been called
model.export('out/theirs.onnx', format='onnx')
"""
