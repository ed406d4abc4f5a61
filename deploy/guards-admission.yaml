# kube-apiserver's --admission-control-config-file, by which it proves itself to the webhook.
# The kubeconfig needs one user, named after the webhook's host and port, such as vwgate.example.com:443.
# Give that user's name, as the gateway authenticates it, to --webhook-allowed-names.
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ValidatingAdmissionWebhook
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: WebhookAdmissionConfiguration
      kubeConfigFile: /etc/kubernetes/vwgate-webhook.kubeconfig
