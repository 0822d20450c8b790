"""Imported by a parent of forks: reads botocore's models of services, which each command would parse."""

import functools

from botocore.loaders import JSONFileLoader, Loader

_read = JSONFileLoader().load_file
JSONFileLoader.load_file = staticmethod(functools.cache(_read))

_loader = Loader()
_loader.load_data("endpoints")
for _service in ("cloudformation", "dynamodb", "lambda", "s3", "ssm", "sts"):
    for _part in ("service-2", "endpoint-rule-set-1"):
        _loader.load_service_model(_service, _part)
