openapi: 3.1.0
info: {title: Status, version: "1"}
paths:
  /services/{name}:
    get:
      operationId: of_service
      summary: Say whether a service is up.
      parameters:
        - {name: name, in: path, required: true, schema: {type: string}}
