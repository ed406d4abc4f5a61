# Add these to the --mapping-file of kcp's front-proxy, with your own address. See docs/install/front-proxy.md.
# The files are where kcp-operator and kcp's Helm chart mount them.
# The gateway needs --requestheader-client-ca-file and --requestheader-allowed-names for this client certificate.
- path: /services/terminatingworkspaces/
  backend: https://vwgate.kcp.svc
  backend_server_ca: /etc/kcp/tls/ca/tls.crt
  proxy_client_cert: /etc/kcp-front-proxy/requestheader-client/tls.crt
  proxy_client_key: /etc/kcp-front-proxy/requestheader-client/tls.key
- path: /services/initializingworkspaces/
  backend: https://vwgate.kcp.svc
  backend_server_ca: /etc/kcp/tls/ca/tls.crt
  proxy_client_cert: /etc/kcp-front-proxy/requestheader-client/tls.crt
  proxy_client_key: /etc/kcp-front-proxy/requestheader-client/tls.key
# For vwgate undelete, purge, legal-hold, pause and history, and for status and why without system:masters.
- path: /vwgate/
  backend: https://vwgate.kcp.svc
  backend_server_ca: /etc/kcp/tls/ca/tls.crt
  proxy_client_cert: /etc/kcp-front-proxy/requestheader-client/tls.crt
  proxy_client_key: /etc/kcp-front-proxy/requestheader-client/tls.key
# Only if shards publish /shards/<name> at the front-proxy's address.
- path: /shards/
  backend: https://vwgate.kcp.svc
  backend_server_ca: /etc/kcp/tls/ca/tls.crt
  proxy_client_cert: /etc/kcp-front-proxy/requestheader-client/tls.crt
  proxy_client_key: /etc/kcp-front-proxy/requestheader-client/tls.key
