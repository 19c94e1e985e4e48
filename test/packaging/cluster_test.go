//go:build packaging

package packaging

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// cluster is Kubernetes' control plane, on the loopback of a host that has no other interface.
// It admits no privileged container.
type cluster struct {
	t    *testing.T
	host *host.Host
	dir  string
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	need.Root(t)
	need.Tools(t, "etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	c := &cluster{t, h, t.TempDir()}
	c.writeCredentials()
	testdata := inCheckout(t, "test/packaging/testdata")

	c.start("etcd --data-dir DIR/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --unsafe-no-fsync")
	c.start(`kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1
		--endpoint-reconciler-type none --service-cluster-ip-range 203.0.113.0/24 --cert-dir DIR --token-auth-file DIR/tokens
		--service-account-issuer test --service-account-key-file DIR/key --service-account-signing-key-file DIR/key
		--admission-control-config-file ` + testdata + "/admission.yaml")
	lab.Eventually(t, rig.Patience, func() error {
		_, err := c.try("get --raw /readyz")
		return err
	})
	c.start("kube-controller-manager --kubeconfig DIR/config --controllers daemonset,serviceaccount --leader-elect=false --secure-port 0")
	c.kubectl("create -f " + testdata + "/crd.yaml -f " + testdata + "/nodes.yaml")
	lab.Eventually(t, rig.Patience, func() error {
		_, err := c.try("get network-attachment-definitions")
		return err
	})
	return c
}

func (c *cluster) writeCredentials() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	lab.Check(c.t, err)
	der, err := x509.MarshalECPrivateKey(key)
	lab.Check(c.t, err)
	token := rand.Text()
	for name, text := range map[string]string{
		"key":    string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})),
		"tokens": token + ",admin,admin,system:masters\n",
		"config": fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "test",
			"contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "ipoibd"}}],
			"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}}],
			"users": [{"name": "admin", "user": {"token": %q}}]}`, token),
	} {
		lab.Check(c.t, os.WriteFile(c.dir+"/"+name, []byte(text), 0o600))
	}
}

func (c *cluster) start(command string) {
	words := strings.Fields(strings.ReplaceAll(command, "DIR", c.dir))
	lab.Start(c.t, c.host, words[0], words[1:]...)
}

// try runs kubectl, which fails if the server has a warning.
func (c *cluster) try(command string) (string, error) {
	return c.host.Run("kubectl", strings.Fields(fmt.Sprintf("--kubeconfig %s/config --cache-dir %[1]s --warnings-as-errors %s", c.dir, command))...)
}

func (c *cluster) kubectl(command string) string {
	c.t.Helper()
	out, err := c.try(command)
	lab.Check(c.t, err)
	return out
}

// manifests is what a cluster makes of those that are shipped.
type manifests struct {
	pod, cardPod string            // as JSON
	networks     map[string]string // CNI configurations, by name
}

func (c *cluster) apply() (m manifests) {
	c.t.Helper()
	dir := inCheckout(c.t, "packaging/kubernetes")
	c.kubectl("apply --validate=strict -k " + dir + "/base")
	lab.Eventually(c.t, rig.Patience, func() error {
		if pods := strings.Fields(c.kubectl("get pods -o jsonpath={.items[*].metadata.name}")); len(pods) != 2 {
			return fmt.Errorf("two nodes have the pods %q:\n%s", pods, c.kubectl("get events"))
		}
		return nil
	})
	m.pod = c.kubectl("get pods -o jsonpath={.items[0]}")
	m.networks = map[string]string{}
	for _, name := range []string{"static", "dhcp"} {
		m.networks[name] = c.kubectl("get network-attachment-definitions " + name + " -o jsonpath={.spec.config}")
	}
	c.kubectl("apply --validate=strict -k " + dir + "/card")
	m.cardPod = c.kubectl("get daemonset ipoibd -o jsonpath={.spec.template}")
	return m
}
