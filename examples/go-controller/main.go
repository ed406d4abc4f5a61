// A terminator on a stock client-go informer. It counts each deleted workspace's ConfigMaps, then releases it.
//
//	go run . -kubeconfig ../controller.kubeconfig -terminator root:archive
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/workqueue"
)

var (
	logicalClusters = schema.GroupVersionResource{Group: "core.kcp.io", Version: "v1alpha1", Resource: "logicalclusters"}
	configMaps      = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
)

type controller struct {
	config     *rest.Config
	terminator string
}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "a kubeconfig whose server is the gateway")
	terminator := flag.String("terminator", "root:archive", "the terminator to act as")
	flag.Parse()

	config, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	controller{config, *terminator}.run(ctx)
}

// in returns a client for one cluster, or for "*".
func (c controller) in(cluster string) dynamic.Interface {
	config := rest.CopyConfig(c.config)
	base, _, _ := strings.Cut(config.Host, "/services/")
	config.Host = strings.TrimSuffix(base, "/") + "/services/terminatingworkspaces/" + c.terminator + "/clusters/" + cluster
	return dynamic.NewForConfigOrDie(config)
}

// keyByCluster renames each object after its cluster. All are named "cluster", so the informer would keep only one.
func keyByCluster(object runtime.Object) error {
	if u, ok := object.(*unstructured.Unstructured); ok {
		u.SetName(u.GetAnnotations()["kcp.io/cluster"])
	}
	return nil
}

func (c controller) run(ctx context.Context) {
	all := c.in("*").Resource(logicalClusters)
	// SetTransform cannot do the renaming: client-go stores a streamed list by name before it runs the transform.
	informer := cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := all.List(ctx, options)
			if err != nil {
				return nil, err
			}
			return list, list.EachListItem(keyByCluster)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			events, err := all.Watch(ctx, options)
			if err != nil {
				return nil, err
			}
			return watch.Filter(events, func(event watch.Event) (watch.Event, bool) {
				return event, keyByCluster(event.Object) == nil
			}), nil
		},
	}, &unstructured.Unstructured{}, 0)

	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
	context.AfterFunc(ctx, queue.ShutDown)
	enqueue := func(object any) { queue.Add(object.(*unstructured.Unstructured).GetName()) }
	handler := cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, object any) { enqueue(object) }}
	if _, err := informer.AddEventHandler(handler); err != nil {
		log.Fatal(err)
	}
	go informer.RunWithContext(ctx)
	if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		log.Printf("synced: %d waiting", len(informer.GetStore().ListKeys()))
	}

	for cluster, done := queue.Get(); !done; cluster, done = queue.Get() {
		if _, waits, _ := informer.GetStore().GetByKey(cluster); !waits {
			queue.Forget(cluster)
		} else if err := c.cleanUp(ctx, cluster); err != nil {
			log.Printf("%s: %v", cluster, err)
			queue.AddRateLimited(cluster)
		}
		queue.Done(cluster)
	}
}

func (c controller) cleanUp(ctx context.Context, cluster string) error {
	client := c.in(cluster)
	current, err := client.Resource(logicalClusters).Get(ctx, "cluster", metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil // released already
	} else if err != nil {
		return err
	}
	content, err := client.Resource(configMaps).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}

	terminators, _, _ := unstructured.NestedStringSlice(current.Object, "status", "terminators")
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"resourceVersion": current.GetResourceVersion()},
		"status":   map[string]any{"terminators": slices.DeleteFunc(terminators, func(t string) bool { return t == c.terminator })},
	})
	if err != nil {
		return err
	}
	if _, err := client.Resource(logicalClusters).Patch(ctx, "cluster", types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
		return err
	}
	log.Printf("released %s, which had %d ConfigMaps", cluster, len(content.Items))
	return nil
}
