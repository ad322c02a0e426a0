# kubectl create --kustomize deploy/kubernetes/job
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: asyncluster
resources:
  - job.yaml
images:
  - name: asyncluster
    newName: registry.example/asyncluster  # or an image built from it that adds your project
    newTag: "1"
