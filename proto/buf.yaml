version: v2
lint:
  use:
    - STANDARD
    - COMMENT_ENUM
    - COMMENT_ENUM_VALUE
    - COMMENT_FIELD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  # StreamCheckInvoke carries the messages of BatchCheckInvoke.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [rolegate/v1/policy.proto]
    RPC_REQUEST_STANDARD_NAME: [rolegate/v1/policy.proto]
    RPC_RESPONSE_STANDARD_NAME: [rolegate/v1/policy.proto]
breaking:
  use:
    - FILE
