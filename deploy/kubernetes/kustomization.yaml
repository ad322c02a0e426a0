# asyncluster token > deploy/kubernetes/token
# kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: asyncluster
resources:
  - namespace.yaml
  - master.yaml
  - worker.yaml
  - network-policy.yaml
images:
  - name: asyncluster
    newName: registry.example/asyncluster  # where you pushed deploy/Dockerfile's image
    newTag: "1"
secretGenerator:
  - name: asyncluster-token
    files: [token]
    options:
      disableNameSuffixHash: true  # Jobs refer to it from outside this kustomization
