"""An OTLP receiver on loopback, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from servers import wait_until

PROMPT_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@dataclass
class Span:
    name: str
    id: str
    parent_id: str
    trace_id: str
    start: int
    end: int
    is_error: bool
    attributes: dict
    resource: dict


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def _mapping(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.raw = bytearray()
        self.headers = {}
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def trace(self, trace_id, *awaited):
        """Its spans, once there is one for each of the `awaited` names."""

        def whole():
            spans = [span for span in self.spans if span.trace_id == trace_id]
            names = [span.name for span in spans]
            return all(names.count(name) >= awaited.count(name) for name in awaited) and spans

        return wait_until(whole)

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        for batch in request.resource_spans:
            resource = _mapping(batch.resource.attributes)
            self.spans += [
                Span(
                    span.name,
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    span.trace_id.hex(),
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    span.status.code == span.status.STATUS_CODE_ERROR,
                    _mapping(span.attributes),
                    resource,
                )
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()

    def _handler(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    collector.headers = self.headers
                    collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        return Handler
