# Only pods of this namespace with the label below get in. They may still call out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: asyncluster
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: asyncluster
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: asyncluster
      ports:  # add those that your own actors listen on, such as a tensor server's
        - port: 8010
        - port: 8011
        - port: 8012
        - port: 8013
    - from:  # for Prometheus, which also needs the view token
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 8011
