// Package sanity runs the upstream csi-sanity suite against the real driver, with real mounts.
package sanity

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"
	"github.com/onsi/gomega"
	"github.com/stretchr/testify/assert"

	"github.com/exascaler-csi/exascaler-csi/test/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// notAdvertised holds the only reasons for which a spec may be skipped.
var notAdvertised = []string{
	"ControllerPublishVolume not supported",
	"ControllerUnpublishVolume not supported",
	"Controller Publish, UnpublishVolume not supported",
	"NodeExpandVolume not supported",
	"SNAPSHOT_ACCESSIBILITY_CONSTRAINTS not supported",
	"GroupControllerService not supported",
}

func TestSanity(t *testing.T) {
	site := rig.NewSite(t)
	controller, node := site.Start("--role=controller"), site.Start("--role=node")

	config := sanity.NewTestConfig()
	config.ControllerAddress, config.Address = controller.Endpoint, node.Endpoint
	config.TargetPath, config.StagingPath = filepath.Join(node.Dir, "target"), filepath.Join(node.Dir, "staging")
	config.TestVolumeSize, config.TestVolumeExpandSize = 64*rig.MiB, 128*rig.MiB
	config.TestVolumeMutableParameters = rig.Params{"stripeCount": "1", "inodeLimit": "100000"}
	defer sanity.GinkgoTest(&config).Finalize()

	ginkgo.ReportAfterEach(func(spec ginkgo.SpecReport) {
		if spec.State == types.SpecStateSkipped && !slices.Contains(notAdvertised, spec.Failure.Message) {
			t.Errorf("%q was skipped: %s", spec.FullText(), spec.Failure.Message)
		}
	})
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	reporter.NoColor, reporter.SilenceSkips = true, true
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)

	site.AwaitEmpty("")
	assert.Empty(t, rig.MountsBelow(t, config.TargetPath))
}
