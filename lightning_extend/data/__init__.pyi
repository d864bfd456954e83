from .factories import extended_model as extended_model
from .factories import timm_model as timm_model
from .factories import torchvision_model as torchvision_model
from .factories import transformers_model as transformers_model
from .image_folder import ImageFolder as ImageFolder
from .text_table import TextTable as TextTable
