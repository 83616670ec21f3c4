apiVersion: v2
name: outrider
description: An LLM inference server
version: 0.1.0
appVersion: 0.1.0
